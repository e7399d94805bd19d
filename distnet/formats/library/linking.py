"""Join the variants, the stored arrays and the entries in one object file."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm

from ...kernels.runtime.processor import LINE_BYTES
from .entries import Entries
from .folding import STORED, Store
from .interface import Plan
from .processors import Variant
from .variant import made_in_another_process, specialize

_MOST_STORED_BYTES = 1 << 30


def _definition(digest: str, content: bytes) -> str:
    """As text, since llvmlite would escape the bytes one by one in Python."""
    return f'@{STORED}.{digest} = constant [{len(content)} x i8] c"\\{content.hex("\\")}", align {LINE_BYTES}\n'


def object_file(name: str, plans: Sequence[Plan], store: Store, variants: list[Variant]) -> tuple[bytes, int]:
    """Its content, and the bytes that a caller's workspace must have, wherever it starts."""
    if (size := sum(map(len, store.stored.values()))) > _MOST_STORED_BYTES:
        raise ValueError(f"the weights take {size:,} bytes, and a library holds at most 1 GiB")
    with ThreadPoolExecutor() as threads:
        made = list(threads.map(lambda variant: made_in_another_process(variant, plans, store.stored), variants))
    workspace_bytes = max(LINE_BYTES, *(each.workspace_bytes for each in made))
    entries = Entries(name, variants, workspace_bytes, store.messages)
    for plan in plans:
        entries.add(plan.procedure)
    context = llvm.create_context()  # of its own, so that it takes the weights with it when it goes
    module = llvm.parse_assembly(str(entries.module), context)
    specialize(module, variants[0].baseline())
    shared = {digest: each.tables.get(digest) or store.stored[digest] for each in made for digest in each.shared}
    for each in made:
        module.link_in(llvm.parse_bitcode(each.bitcode, context))
    module.link_in(llvm.parse_assembly("".join(_definition(*pair) for pair in sorted(shared.items())), context))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in entries.exported:
            symbol.linkage = llvm.Linkage.internal
    module.verify()
    return variants[0].baseline().machine().emit_object(module), workspace_bytes + LINE_BYTES
