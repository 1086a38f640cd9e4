"""What a simulated launch did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """Counts over one launch. Buffers go by name, and whatever is absent counts as zero."""

    # Wavefronts of shared memory beyond one for each phase of an access.
    load_conflicts: Counter[str] = field(default_factory=Counter)
    store_conflicts: Counter[str] = field(default_factory=Counter)
    # By class name, once for each warp that runs the instruction.
    instructions: Counter[str] = field(default_factory=Counter)
    global_bytes_read: Counter[str] = field(default_factory=Counter)
    global_bytes_written: Counter[str] = field(default_factory=Counter)

    @property
    def bank_conflicts(self) -> Counter[str]:
        """The bank conflicts of loads and stores together."""
        return self.load_conflicts + self.store_conflicts
