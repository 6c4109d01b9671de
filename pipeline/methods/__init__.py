"""The few-shot methods. To add one, create its module and register it here."""

from .anil import Anil
from .baseline import Baseline
from .matching import Matching
from .method import Method
from .prototypical import Prototypical
from .relation import Relation
from .ridge import Ridge
from .siamese import Siamese
from .tim import Tim

METHODS: dict[str, type[Method]] = {
    "prototypical": Prototypical,
    "matching": Matching,
    "relation": Relation,
    "siamese": Siamese,
    "ridge": Ridge,
    "baseline": Baseline,
    "anil": Anil,
    "tim": Tim,
}
