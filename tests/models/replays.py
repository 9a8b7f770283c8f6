import torch
from pandas.testing import assert_frame_equal

import llmlab


def op_by_op(model, prompt, **options):
    with model.hook("*.resid_pre", lambda x, site: None):
        return llmlab.trace(model, prompt, **options)


def assert_same(a, b, sites):
    assert_frame_equal(
        a.stats.drop(columns="seconds"), b.stats.drop(columns="seconds"), check_exact=True
    )
    for site in sites:
        torch.testing.assert_close(a[site], b[site], rtol=0, atol=0, equal_nan=True)
    assert (a.onsets, a.token_ids) == (b.onsets, b.token_ids)
