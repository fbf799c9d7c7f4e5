import pytest
import torch


@pytest.fixture
def four_torch_threads():
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(previous_thread_count)
