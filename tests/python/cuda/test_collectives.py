"""Collectives on a GPU, whose backward pass runs on a thread of its own."""

import torch_simple_trace as st
from gpu import script
from harness import line_of
from queued_jobs import findings_of_job, line


def test_a_collective_at_the_end_of_a_backward_pass_has_the_line_of_backward():
    script("""
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        mesh = dist.init_device_mesh("cuda", (2,))
        model = fully_shard(torch.nn.Linear(8, 8).cuda(), mesh=mesh)
        with st.simple_trace(output="run.trace"):
            y = model(torch.ones(4, 8).cuda())
            y.backward(torch.ones(4, 8).cuda())  # the pass
    """)
    [*_, last] = (call for call in st.load("run.rank0.trace") if call["op"].startswith("c10d::"))
    assert last["tid"] != last["pid"] and last["line"] == line_of("# the pass", "script.py")


def test_the_first_message_that_was_not_matched_holds_up_a_stream():
    [found] = findings_of_job("messages", "a rank stalls", "cuda", warm=None)
    assert (found["rule"], found["at"]["op"]) == ("hang", "c10d::send")
    assert found["at"]["line"] == line("messages")
