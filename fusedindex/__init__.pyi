"""The public names, for type checkers. `__init__.py` imports each at its first use."""

from fusedindex.encoding.projection import Block as Block
from fusedindex.encoding.projection import Hashes as Hashes
from fusedindex.errors import ClusterError as ClusterError
from fusedindex.errors import ConflictError as ConflictError
from fusedindex.errors import CorruptIndexError as CorruptIndexError
from fusedindex.errors import FusedIndexError as FusedIndexError
from fusedindex.errors import InputError as InputError
from fusedindex.errors import KernelError as KernelError
from fusedindex.errors import LimitError as LimitError
from fusedindex.errors import MissingExtraError as MissingExtraError
from fusedindex.errors import StateError as StateError
from fusedindex.errors import StorageError as StorageError
from fusedindex.errors import UndoAnswer as UndoAnswer
from fusedindex.evaluation.comparison import compare as compare
from fusedindex.evaluation.report import Report as Report
from fusedindex.hashing.bit_selection import DominantSets as DominantSets
from fusedindex.hashing.bit_selection import MostReliable as MostReliable
from fusedindex.hashing.bit_selection import RandomShares as RandomShares
from fusedindex.hashing.bit_selection import SimilarityPreserving as SimilarityPreserving
from fusedindex.hashing.families import Discriminant as Discriminant
from fusedindex.hashing.families import Itq as Itq
from fusedindex.hashing.families import Lsh as Lsh
from fusedindex.hashing.families import Spectral as Spectral
from fusedindex.hashing.spaces import Kernel as Kernel
from fusedindex.images.dataset import Images as Images
from fusedindex.index import FusedIndex as FusedIndex
from fusedindex.io.reader import Collection as Collection
from fusedindex.io.reader import read_features as read_features
from fusedindex.items.results import DuplicateGroups as DuplicateGroups
from fusedindex.items.results import DuplicatePairs as DuplicatePairs
from fusedindex.items.results import Hit as Hit
from fusedindex.items.results import Hits as Hits
from fusedindex.records.link import link as link
from fusedindex.records.links import Links as Links
from fusedindex.records.pair_evaluation import PairEvaluation as PairEvaluation
from fusedindex.records.table import Records as Records
from fusedindex.storage.directory import check_destination as check_destination
from fusedindex.training.methods.multiview import Chms as Chms
from fusedindex.training.methods.multiview import Mfh as Mfh
from fusedindex.training.methods.multiview import Mfkh as Mfkh
from fusedindex.training.methods.pooled import Fusion as Fusion
from fusedindex.training.methods.pooled import Pooled as Pooled

__version__: str
