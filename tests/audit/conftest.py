import pytest
import torch


@pytest.fixture(scope="package")
def warm_compiler():
    """The compiler's first use takes seconds. Done here, forked ranks need not each repeat it."""
    torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2, requires_grad=True))
    torch.compiler.reset()
