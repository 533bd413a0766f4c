import pytest

import nestsave


@pytest.fixture
def imported(path):
    """Converts a file, and loads the result."""

    def convert_and_load(source, to=None, **options):
        nestsave.convert(source, path, durable=False, **options)
        return nestsave.load(path, to=to)

    return convert_and_load


@pytest.fixture
def exported(tmp_path):
    """Saves a state, and converts it to a file of this name."""

    def save_and_convert(state, name, metadata=None, **options):
        nestsave.save(tmp_path / "original.nest", state, metadata=metadata, durable=False)
        nestsave.convert(tmp_path / "original.nest", tmp_path / name, durable=False, **options)
        return tmp_path / name

    return save_and_convert
