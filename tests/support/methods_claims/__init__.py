"""Check each sentence of a Methods text against what its runs stored, without `reports`.

A claim is a regular expression for a sentence without its citations, and a function that gets the
provenance and the expression's groups, and asserts that the sentence is true.
"""

from support.methods_claims import data, features, model, splits, statistics  # noqa: F401  (register their claims)
from support.methods_claims.provenance import Provenance
from support.methods_claims.registry import CITATION, check_methods

__all__ = ["CITATION", "Provenance", "check_methods"]
