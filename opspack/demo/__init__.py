"""`python -m opspack.demo`: trains a small compiled DLRM. Its modules are not part of the public interface."""
