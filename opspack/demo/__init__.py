"""`python -m opspack.demo`: trains a small compiled model. Its modules are not part of the public interface."""
