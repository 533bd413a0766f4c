"""Tell what a file is from its first bytes."""

HDF5 = b"\x89HDF\r\n\x1a\n"
SNIFFED_BYTES = 1024


def foreign_format(head: bytes) -> str | None:
    """The name of the checkpoint format that starts like this."""
    if head.startswith(b"PK\x03\x04"):
        first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return "NumPy .npz" if first_name.endswith(b".npy") else "PyTorch" if b"data.pkl" in first_name else "zip"
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return "safetensors"
    for magic, name in (
        (b"HDF5-based Julia Data Format", "JLD2"),
        (HDF5, "HDF5"),
        (b"\x93NUMPY", "NumPy .npy"),
        (b"GGUF", "GGUF"),
        (b"NRUB", "Burn .bpk"),
        (b"\x83\xa8metadata", "Burn .mpk"),
        (b"nx\x01", "Nx"),
        (b"\x80\x02\x8a\x0al\xfc\x9c", "PyTorch"),
        ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "pickle"),
    ):
        if head.startswith(magic):
            return name
    if len(head) > 2 and 0x81 <= head[0] <= 0x8F and 0xA1 <= head[1] <= 0xBF:
        return "MessagePack"
    return None


def explain(head: bytes) -> str:
    """What a file without our magic number is, and what to do about it."""
    if not head:
        return "the file is empty (0 bytes); the copy or download that made it did not finish"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the checkpoint; run `git lfs pull`"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "this is an HTML or XML page, probably an error from a download; check the address and fetch it again"
    if head.startswith(b"\x1f\x8b"):
        return "this is a gzip archive; unpack it first"
    if name := foreign_format(head):
        return f"this is a {name} file, not a nestsave file; read it with its own library, then nestsave.save it"
    if head[512:520] == HDF5:
        return "the header is damaged, or this is an HDF5 file that nestsave did not write"
    return f"not a nestsave file: it starts with {head[:8]!r}"
