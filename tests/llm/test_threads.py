import gc
import multiprocessing
import pickle
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher import LLM
from launcher.errors import JobError
from tests.llm.scripted import eventually, saying


def test_sixteen_threads_get_the_answers_of_a_lone_call(tiny_model):
    prompts = [f"Question {number}: " + "why " * number for number in range(48)]
    with LLM(tiny_model, generation_config={"max_new_tokens": 24, "logprobs": True}) as llm:
        alone = llm.generate(prompts)
        with ThreadPoolExecutor(16) as pool:
            assert list(pool.map(lambda prompt: llm.generate(prompt)[0], prompts)) == alone
            assert list(pool.map(lambda prompt: "".join(llm.stream(prompt)), prompts)) == [one.text for one in alone]


def test_a_dropped_stream_cancels_its_request(tiny_model):
    llm = saying(tiny_model, "12345")
    llm.backend.step_limit = 1
    for _ in llm.stream("Hi"):
        break
    eventually(lambda: llm.backend.calls == [("submit", 0), ("step",), ("cancel", 0)])


def test_another_thread_can_cancel_a_generation(tiny_model):
    llm = saying(tiny_model, "12345")
    llm.backend.step_limit = 0
    generation = llm.submit("Hi")
    threading.Timer(0.02, generation.cancel).start()
    assert list(generation) == []
    assert generation.result().error == "the request was cancelled"


def test_ctrl_c_while_waiting_cancels_the_request(tiny_model):
    llm = saying(tiny_model, "12345")
    llm.backend.step_limit = 0
    generation = llm.submit("Hi")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        generation.result()
    eventually(lambda: ("cancel", 0) in llm.backend.calls)


def test_a_device_that_cannot_even_cancel_hangs_nobody(tiny_model):
    llm = saying(tiny_model)
    llm.backend.step = llm.backend.cancel = lambda *request: 1 / 0
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            llm.generate(["Hi", "Ho"])


def test_a_failed_step_is_raised_to_all_who_wait_and_the_model_goes_on(tiny_model):
    llm = saying(tiny_model, "12345")
    llm.backend.step_limit, step = 1, llm.backend.step
    stream = llm.stream("Hi")
    assert next(stream) == "1"

    def fail_with_two():
        if len(llm.backend.running) == 2:
            raise MemoryError
        return step()

    llm.backend.step = fail_with_two
    with pytest.raises(MemoryError):
        llm.generate("Hi")
    with pytest.raises(MemoryError):
        list(stream)
    llm.backend.step_limit = 99
    assert llm.generate("Hi")[0].text == "12345"


def test_close_ends_open_answers_and_releases_the_backend(tiny_model):
    with saying(tiny_model) as llm:
        llm.backend.step_limit = 0
        stream, calls, backend = llm.stream("Hi"), llm.backend.calls, weakref.ref(llm.backend)
    assert calls[-1] == ("close",) and backend() is None
    with pytest.raises(JobError, match="closed"):
        list(stream)
    with pytest.raises(RuntimeError, match="has been closed"):
        llm.generate("Hi")
    llm.close()


def test_a_dropped_llm_ends_its_thread_but_not_while_a_stream_is_open(tiny_model):
    llm = saying(tiny_model)
    stream, calls = llm.stream("Hi"), llm.backend.calls
    del llm
    assert "".join(stream) == "Hello world"
    del stream
    gc.collect()
    assert calls[-1] == ("close",)


def test_a_forked_process_is_told_to_use_spawn(tiny_model):
    llm = saying(tiny_model)
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def child():
        for use in (lambda: llm.generate("Hi"), lambda: LLM(tiny_model)):
            try:
                messages.put(repr(use()))
            except JobError as error:
                messages.put(str(error))

    process = context.Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert "spawn" in messages.get() and "spawn" in messages.get()
    with pytest.raises(JobError, match="spawn"):
        pickle.dumps(llm.generate)
