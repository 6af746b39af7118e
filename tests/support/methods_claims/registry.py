"""Match sentences to claims."""

import re

CITATION = r"(?:[A-Z]\. )?[A-Z]\w+(?: et al\.| and [A-Z]\w+)? \d{4}"
CLAIMS = {}


def check_methods(text, provenance):
    """Assert that every sentence of `text` matches a claim, and that the claim is true."""
    text = re.sub(rf" \({CITATION}(; {CITATION})*\)|; after {CITATION}", "", text)
    for sentence in re.split(r"(?<! al)\.(?:\s+|$)", text.strip())[:-1]:
        matches = [(re.fullmatch(pattern, sentence), check) for pattern, check in CLAIMS.items()]
        match, check = next((pair for pair in matches if pair[0]), (None, None))
        assert match, f"No claim matches: {sentence}"
        check(provenance, *match.groups())


def register_claim(pattern):
    def register(check):
        CLAIMS[pattern] = check
        return check

    return register
