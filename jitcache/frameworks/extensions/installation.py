"""Reading facts from the installed torch's files. Only a miss needs them."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from pathlib import Path

from jitcache.frameworks.extensions.extension import TORCH_FOLDER

INCLUDE = os.path.join(TORCH_FOLDER, "include")
#: The folders that torch gives the compiler with `-isystem`, apart from CUDA's.
SYSTEM_FOLDERS = (INCLUDE, f"{INCLUDE}/torch/csrc/api/include", sysconfig.get_path("include", "posix_prefix"))

#: What the stand-in headers assume of the types that they pass to torch's libraries, as patterns for torch's headers.
LAYOUTS = {
    "c10/core/Scalar.h": r"Tag \{ HAS_d, HAS_i, HAS_u, HAS_z, HAS_b,.*\n  Tag tag;\s+(?://.*?\n\s*)*union v_t",
    "c10/core/Device.h": r"DeviceIndex = int8_t;.*\n  DeviceType type_;\n  DeviceIndex index_ = -1;",
    "c10/core/SymInt.h": r"\n  int64_t data_;\n};",
    "c10/core/Stream.h": r"StreamId = int64_t;.*\n  Device device_;\n  StreamId id_;",
    "c10/util/OptionalArrayRef.h": r"\n  std::optional<ArrayRef<T>> wrapped_opt_array_ref;\n};",
    "torch/headeronly/util/HeaderOnlyArrayRef.h": r"\n  const T\* Data;.*?\n  size_type Length;",
    "ATen/core/IListRef.h": r"\.\.\.\) \\\n  _\(Unboxed.*\n  Payload payload_;\n  IListRefTag tag_;\n};",
    "ATen/TensorIndexing.h": r"\{ None, Ellipsis, SymInt, Boolean, Slice, Tensor \}"
    r".*SymInt start_;\s+c10::SymInt stop_;"
    r".*SymInt integer_ = 0;\s+bool boolean_ = false;\s+Slice slice_;\s+Tensor tensor_;\s+TensorIndexType type_;\n};",
    "ATen/core/TensorBase.h": r"\n  c10::intrusive_ptr<TensorImpl, UndefinedTensorImpl> impl_;",
    "torch/csrc/Dtype.h": r"THPDtype \{\s+PyObject_HEAD\s+at::ScalarType scalar_type;",
    "torch/csrc/utils/pybind.h": r"type_caster<at::IntArrayRef> \{[^}]*private:\s+std::vector<int64_t> v_value;\n};",
}


def schema_files() -> list[str]:
    """The headers that change with any operator, as they may under one version where torch is built from source."""
    paths = (f"{INCLUDE}/ATen/{name}.h" for name in ("RegistrationDeclarations", "core/TensorBody", "Dispatch"))
    return list(filter(os.path.isfile, paths))


@functools.lru_cache(maxsize=256)
def header(name: str) -> str:
    """The text of one of torch's headers. It is empty if this torch has no such header."""
    path = Path(INCLUDE, name)
    return path.read_text("utf-8") if path.is_file() else ""


@functools.cache
def unknown_layout() -> str | None:
    """A header whose types are not laid out as the stand-ins assume, if there is one."""
    return next((name for name, pattern in LAYOUTS.items() if not re.search(pattern, header(name), re.DOTALL)), None)


@functools.cache
def standard() -> str:
    """The `-std` that torch gives an extension. Its module is read, since importing it takes as long as a compile."""
    text = Path(TORCH_FOLDER, "utils", "cpp_extension.py").read_text("utf-8")
    found = re.search(r"""\[['"]-fPIC['"], ['"](-std=c\+\+\d+)['"]\]""", text)
    return found[1] if found else "-std=c++20"


def macro(name: str, text: str) -> str:
    """A macro's whole `#define` in this text."""
    found = re.search(rf"#define {name}\b(?:.*\\\n)*.*\n", text)
    return found[0] if found else ""


def scalar_types() -> list[tuple[str, str]]:
    """The C++ type and the name of each dtype, in the order of their numbers."""
    listing = macro("AT_FORALL_SCALAR_TYPES_WITH_COMPLEX_AND_QINTS", header("torch/headeronly/core/ScalarType.h"))
    return re.findall(r"_\((.+), (\w+)\)", listing)
