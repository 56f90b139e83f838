"""The addresses and fingerprints that have a special meaning in a scan."""

#: The address of a gradient that is ``None``. Zero cannot serve, because an empty tensor has that address.
ABSENT = -1
#: The address of a gradient that ``offload="all"`` has sent to the host.
ON_HOST = -2

# The fingerprint of a usable tensor is odd, so none can equal these.
#: The object is ``None``.
NONE = 0
#: The object is not a strided tensor, or it reaches past the end of its storage.
UNUSABLE = 2
#: The native scan could not judge the object, and leaves it to the Python scan.
ASK_PYTHON = 4
