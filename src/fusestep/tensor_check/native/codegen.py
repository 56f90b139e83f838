"""Assemble the native scan's LLVM module: its declarations, its small helpers and its three entry points."""

from __future__ import annotations

from fusestep.tensor_check.markers import ASK_PYTHON
from fusestep.tensor_check.native.fingerprint_ir import GETTERS, fingerprint_source
from fusestep.tensor_check.native.layout import PARAM_COUNT, TENSOR_COUNT, Offsets
from fusestep.tensor_check.native.traversal_ir import traversal_source

TORCH_FUNCTIONS = (*(f"aoti_torch_get_{name}" for name in GETTERS), "aoti_torch_dtype_element_size")
_PYTHON_DECLARATIONS = {
    "PyList_Size": "i64 @PyList_Size(ptr)",
    "PyList_GetItem": "ptr @PyList_GetItem(ptr, i64)",
    "PyTuple_Size": "i64 @PyTuple_Size(ptr)",
    "PyTuple_GetItem": "ptr @PyTuple_GetItem(ptr, i64)",
    "PyDict_GetItem": "ptr @PyDict_GetItem(ptr, ptr)",
    "PyDict_Next": "i32 @PyDict_Next(ptr, ptr, ptr, ptr)",
    "PyType_IsSubtype": "i32 @PyType_IsSubtype(ptr, ptr)",
}
PYTHON_FUNCTIONS = tuple(_PYTHON_DECLARATIONS)


def scan_source(offsets: Offsets, plain_keys: int, lazy_keys: int) -> str:
    """Return the module's IR. ``fingerprint_source`` explains the two masks of dispatch keys."""
    declarations = [
        *(f"i32 @aoti_torch_get_{name}(ptr, ptr)" for name in GETTERS),
        "i64 @aoti_torch_dtype_element_size(i32)",
        "void @llvm.prefetch.p0(ptr, i32, i32, i32)",
        *_PYTHON_DECLARATIONS.values(),
    ]
    parts = [
        _HELPERS,
        traversal_source(offsets),
        fingerprint_source(offsets, plain_keys, lazy_keys),
        _SCAN,
        _SAME_ITEMS,
    ]
    return "\n".join([*(f"declare {line}" for line in declarations), *parts])


_HELPERS = """
define internal ptr @load_pointer(ptr %base, i64 %index) {
  %at = getelementptr ptr, ptr %base, i64 %index
  %word = load ptr, ptr %at
  ret ptr %word
}

define internal i64 @load_integer(ptr %base, i64 %index) {
  %at = getelementptr i64, ptr %base, i64 %index
  %number = load i64, ptr %at
  ret i64 %number
}

; Returns the address of element %index in one of the context's arrays.
define internal ptr @element_at(ptr %context, i64 %array, i64 %index) {
  %base = call ptr @load_pointer(ptr %context, i64 %array)
  %at = getelementptr i64, ptr %base, i64 %index
  ret ptr %at
}

; Multiplies two words, and returns the xor of the two halves of the 128-bit product.
define internal i64 @fold(i64 %a, i64 %b) {
  %a.wide = zext i64 %a to i128
  %b.wide = zext i64 %b to i128
  %product = mul i128 %a.wide, %b.wide
  %shifted = lshr i128 %product, 64
  %both = xor i128 %product, %shifted
  %folded = trunc i128 %both to i64
  ret i64 %folded
}

; Adds one word to a running hash.
define internal i64 @mix(i64 %hash, i64 %word) {
  %joined = xor i64 %hash, %word
  %spread = mul i64 %joined, -7046029254386353131
  %high = lshr i64 %spread, 29
  %mixed = xor i64 %spread, %high
  ret i64 %mixed
}
"""


_SCAN = f"""
; Scans the tensors from %first up to %stop, and returns how many are left for Python. It goes backwards, so that the
; parameters are in cache when their gradients are looked up.
define internal i64 @scan_range(ptr %context, i64 %first, i64 %stop) {{
entry:
  br label %test
test:
  %end = phi i64 [%stop, %entry], [%index, %body]
  %left = phi i64 [0, %entry], [%left.next, %body]
  %more = icmp sgt i64 %end, %first
  br i1 %more, label %body, label %done
body:
  %index = sub i64 %end, 1
  call void @prefetch_ahead(ptr %context, i64 %index)
  %fingerprint = call i64 @scan_tensor(ptr %context, i64 %index)
  %asks = icmp eq i64 %fingerprint, {ASK_PYTHON}
  %one = zext i1 %asks to i64
  %left.next = add i64 %left, %one
  br label %test
done:
  ret i64 %left
}}

; Scans the gradients and the parameters, and returns how many are left for Python. It uses only the context.
define i64 @scan_gradients(ptr %state, ptr %keys, ptr %context) {{
  %param_count = call i64 @load_integer(ptr %context, i64 {PARAM_COUNT})
  %stop = mul i64 %param_count, 2
  %left = call i64 @scan_range(ptr %context, i64 0, i64 %stop)
  ret i64 %left
}}

; Scans the tensors in the optimizer's %state under each parameter's tuple of %keys, and returns how many are left for
; Python. Returns -1, with nothing scanned, if %state lacks a parameter or has them in another order.
define i64 @scan_state(ptr %state, ptr %keys, ptr %context) {{
entry:
  %param_count = call i64 @load_integer(ptr %context, i64 {PARAM_COUNT})
  %tensor_count = call i64 @load_integer(ptr %context, i64 {TENSOR_COUNT})
  %in_order = call i1 @find_state_dicts(ptr %state, ptr %context, i64 %param_count)
  br i1 %in_order, label %start, label %done
start:
  call void @collect_state(ptr %keys, ptr %context, i64 %param_count)
  call void @prefetch_dtensors(ptr %context, i64 %param_count, i64 %tensor_count)
  %first = mul i64 %param_count, 2
  %left = call i64 @scan_range(ptr %context, i64 %first, i64 %tensor_count)
  ret i64 %left
done:
  ret i64 -1
}}
"""

_SAME_ITEMS = """
; Returns whether two lists of equal length hold the same objects. It compares addresses, and never reads the objects.
define i64 @same_items(ptr %first, ptr %second, ptr %unused) {
entry:
  %count = call i64 @PyList_Size(ptr %first)
  br label %test
test:
  %index = phi i64 [0, %entry], [%index.next, %body]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %body, label %done
body:
  %a = call ptr @PyList_GetItem(ptr %first, i64 %index)
  %b = call ptr @PyList_GetItem(ptr %second, i64 %index)
  %index.next = add i64 %index, 1
  %same = icmp eq ptr %a, %b
  br i1 %same, label %test, label %done
done:
  %result = phi i64 [1, %test], [0, %body]
  ret i64 %result
}
"""
