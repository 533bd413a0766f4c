from nestsave.cli import main

main(prog_name="nestsave")
