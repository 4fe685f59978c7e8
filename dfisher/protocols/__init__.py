"""The papers' experiments, each as one function that returns our figures beside theirs.

Every function takes the data, the directory for the run, and any other argument of :class:`Run`.
"""

from dfisher.protocols.ablation import table1, table2
from dfisher.protocols.forests import bosch
from dfisher.protocols.sparsity import figure1
from dfisher.protocols.splits import table3

__all__ = ["bosch", "figure1", "table1", "table2", "table3"]
