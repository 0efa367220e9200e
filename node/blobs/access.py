"""These rules say which of a job's blobs a node shows to which of the job's parties."""

from collections import defaultdict
from collections.abc import Iterable

from market.base.record import Digest
from market.protocol.spec import Posting


class BlobAccess:
    """Being hired costs nothing, so a miner may read only what its own tasks need."""

    def __init__(self, posting: Posting) -> None:
        spec = posting.spec
        self.shared = {spec.work, *spec.inputs, *spec.probe.inputs}
        """Every hired miner may read these blobs."""
        self.hidden: set[Digest] = set()
        """These blobs are never served, even to the job's parties."""
        self._posting = posting
        self._granted: defaultdict[str, set[Digest]] = defaultdict(set)

    def grant(self, miner: str, blobs: Iterable[Digest]) -> None:
        self._granted[miner].update(blobs)

    def allows(self, holder: str, reader: str, blob: Digest) -> bool:
        """Return whether the node `holder` may serve `blob` to `reader`, a party to the job."""
        terms = self._posting.terms
        if reader in terms.committee:
            return True
        if reader == terms.poster:
            # Outputs come from a verifier, which will see them paid. Only a caller of live
            # stages, who pays for each call before it is answered, reads from a miner.
            return holder in terms.committee or self._posting.spec.traits.is_live
        return blob in self.shared or blob in self._granted.get(reader, ())
