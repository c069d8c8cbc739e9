"""The key `network.gpu`: what the tasks that run at once on a GPU have to share."""

from typing import Annotated

from msgspec import Meta, Struct

Sms = Annotated[int, Meta(ge=1, le=4096)]


class GpuParts(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    sms: Sms | None = None  # those that the engine may use; all of the GPU's by default
    communication_sms: Sms | None = None  # those that a communication kernel holds; the library's own by default
