"""Finds the GPUs to train on, or the reason why there are none."""

import ctypes.util
import functools
import importlib.util
import logging
import os
from pathlib import Path

import tensorflow as tf

from tff_ad.errors import UserError

HOST = "/device:CPU:0"
_DRIVER_FILE = Path("/dev/nvidiactl")


def choose_devices(wanted: str) -> list[str]:
    """TensorFlow's names of the devices for `--device`."""
    gpus = [] if wanted == "cpu" else tf.config.get_visible_devices("GPU")
    if wanted == "gpu" and not gpus:
        raise UserError(f"--device=gpu, but no GPU is usable: {_obstacle()}.")
    if wanted == "auto" and not gpus and _DRIVER_FILE.exists():
        _warn_once(f"Training on the CPU, although this machine has a GPU: {_obstacle()}.")
    return [gpu.name.replace("physical_device", "device") for gpu in gpus] or [HOST]


def is_gpu(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type == "GPU"


def describe_device(device: str) -> str:
    if not is_gpu(device):
        return "CPU"
    index = tf.DeviceSpec.from_string(device).device_index
    details = tf.config.experimental.get_device_details(tf.config.list_physical_devices("GPU")[index])
    return f"GPU {gpu_number(device)} ({details.get('device_name', 'unnamed')})"


def gpu_number(device: str) -> str:
    """What CUDA_VISIBLE_DEVICES calls this GPU."""
    index, visible = tf.DeviceSpec.from_string(device).device_index, os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index] if visible else str(index)


def _obstacle() -> str:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides them all"
    if not ctypes.util.find_library("cuda"):
        return "no NVIDIA driver is installed"
    if not (importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cudnn")):
        return "the CUDA libraries are missing, so install tff-ad's gpu extra"
    return "TensorFlow finds none that CUDA 11.8 can use. Set TF_CPP_MIN_LOG_LEVEL=0 to see its reason"


_warn_once = functools.cache(logging.getLogger(__name__).warning)
