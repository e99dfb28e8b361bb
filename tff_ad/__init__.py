"""Federated training of diagnostic classifiers on TensorFlow Federated. See docs/python-api.md."""

import os

import lazy_loader

# TensorFlow reads these once, early, so they are set before any module here imports it.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("TF_CUDNN_DETERMINISTIC", "1")
# gRPC would print a line for each failed attempt to connect.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# Lets each worker's session have one thread of its own, whatever the rest of the program uses.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "1")


# __init__.pyi lists the public names. Each is imported when it is first used.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
