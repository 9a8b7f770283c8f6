import numpy as np
import pytest
import torch

from llmlab import LlmlabError
from tests.support import tiny

NOT_IDS = [None, 1.5, "a", True, -1, 2**32, 2**70, [1], torch.ones(()), np.arange(2)]


@pytest.fixture(scope="module")
def tokenizer():
    return tiny(kernels="eager").tokenizer


def test_ids_may_be_in_any_container(tokenizer):
    ids = [104, 105]
    tensor = torch.tensor(ids)
    for given in (
        tuple(ids),
        iter(ids),
        np.array(ids),
        tensor,
        list(tensor),
        list(tensor.split(1)),
    ):
        assert tokenizer.decode(given) == "hi"
    assert tokenizer.token_text(tensor[0]) == tokenizer.token_text(np.int32(104)) == "h"
    assert tokenizer.decode([]) == tokenizer.decode([10**6]) == tokenizer.token_text(10**6) == ""


@pytest.mark.parametrize("given", [5, None, "hi", {"input_ids": [5]}, torch.tensor(5)], ids=repr)
def test_decode_wants_a_list(tokenizer, given):
    with pytest.raises(LlmlabError, match="takes a list of token ids"):
        tokenizer.decode(given)


@pytest.mark.parametrize("given", NOT_IDS, ids=repr)
def test_what_is_no_id(tokenizer, given):
    with pytest.raises(LlmlabError, match="token id must be a whole number"):
        tokenizer.decode([5, given])
    with pytest.raises(LlmlabError, match="token id must be a whole number"):
        tokenizer.token_text(given)


def test_decode_takes_no_batch(tokenizer):
    with pytest.raises(LlmlabError, match=r"not \[5, 7\]"):
        tokenizer.decode(torch.tensor([[5, 7]]))


@pytest.mark.parametrize(
    ("text", "special", "words"),
    [
        (b"hi", True, "takes a string"),
        (["hi"], True, "takes a string"),
        ("\ud800", True, "not valid Unicode"),
        ("hi", "no", "True or False"),
    ],
    ids=["bytes", "list", "surrogate", "flag"],
)
def test_what_encode_refuses(tokenizer, text, special, words):
    with pytest.raises(LlmlabError, match=words):
        tokenizer.encode(text, add_special_tokens=special)
