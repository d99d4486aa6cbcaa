"""Each engine behind one call, in a process of its own: a job comes in as a line of JSON, and its times go out.

This file runs in the peers' environments too, so each engine imports what it needs itself.
"""

import json
import os
import resource
import sys
import time

import numpy as np

SAMPLING = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
CONTEXT = 4608


def mindlaunch(model, threads, settings):
    from launcher import LLM
    from launcher.llm import Query

    llm = LLM(model, **{"cpu.threads": threads, "context.device_target": "CPU"}, **settings)

    def run(prompts, lengths, sampled):
        decoding = {"ignore_eos": True, "do_sample": sampled} | (SAMPLING if sampled else {})
        if len(prompts) > 1:
            queries = [
                Query(ids, settings=decoding | {"max_new_tokens": n}) for ids, n in zip(prompts, lengths, strict=True)
            ]
            return [len(answers[0].token_ids) for _, answers in llm.complete(queries)], None
        stream = llm.stream(prompts[0], max_new_tokens=lengths[0], **decoding)
        first, *_ = [time.perf_counter() for _ in stream] or [time.perf_counter()]
        return [len(stream.completion.token_ids)], first

    return run


def llama_cpp(model, threads, settings):
    """Through its C interface, all sequences in each batch, as its server would run them."""
    import llama_cpp as llama
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    llama.llama_backend_init()
    weights = llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(weights))
    batch = llama.llama_batch_init(CONTEXT, 0, 1)
    lookup = LlamaPromptLookupDecoding(3, settings["guesses"]) if "guesses" in settings else None

    parameters = llama.llama_context_default_params()
    parameters.n_ctx, parameters.n_batch = max(CONTEXT, 256 * settings["sequences"]), CONTEXT
    parameters.n_seq_max, parameters.flash_attn_type = settings["sequences"], int(settings["flash_attention"])
    parameters.n_threads = parameters.n_threads_batch = threads
    parameters.kv_unified = settings.get("kv_unified", False)
    if settings.get("int8_cache"):
        parameters.type_k = parameters.type_v = llama.GGML_TYPE_Q8_0
    context = llama.llama_init_from_model(weights, parameters)

    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for step in (
        llama.llama_sampler_init_top_k(SAMPLING["top_k"]),
        llama.llama_sampler_init_temp(SAMPLING["temperature"]),
        llama.llama_sampler_init_top_p(SAMPLING["top_p"], 1),
        llama.llama_sampler_init_dist(0),
    ):
        llama.llama_sampler_chain_add(sampler, step)

    def decode(rows, sampled):
        batch.n_tokens = len(rows)
        for index, (sequence, position, token, wanted) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.logits[index] = token, position, wanted
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
        assert llama.llama_decode(context, batch) == 0
        if sampled:
            return [llama.llama_sampler_sample(sampler, context, index) for index, row in enumerate(rows) if row[3]]
        logits = [llama.llama_get_logits_ith(context, index) for index, row in enumerate(rows) if row[3]]
        return [int(np.ctypeslib.as_array(row, (vocabulary,)).argmax()) for row in logits]

    def run(prompts, lengths, sampled):
        assert len(set(lengths)) == 1
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        rows = [(s, p, token, p == len(ids) - 1) for s, ids in enumerate(prompts) for p, token in enumerate(ids)]
        texts = [[*ids, token] for ids, token in zip(prompts, decode(rows, sampled), strict=True)]
        first = time.perf_counter()
        while (left := len(prompts[0]) + lengths[0] - len(texts[0])) > 0:
            if lookup:
                text, start = texts[0], len(texts[0]) - 1
                guesses = lookup(np.array(text, np.intc)).tolist()[: left - 1]
                rows = [(0, p, token, True) for p, token in enumerate([text[-1], *guesses], start)]
                chosen = decode(rows, sampled)
                text += chosen[: 1 + next((n for n, guess in enumerate(guesses) if guess != chosen[n]), len(guesses))]
                llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, len(text) - 1, -1)
            else:
                chosen = decode([(s, len(text) - 1, text[-1], True) for s, text in enumerate(texts)], sampled)
                for text, token in zip(texts, chosen, strict=True):
                    text.append(token)
        return [len(text) - len(ids) for text, ids in zip(texts, prompts, strict=True)], first

    return run


def openvino(model, threads, settings):
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 2, settings.pop("prefix_cache")
    scheduler.max_num_batched_tokens = settings.pop("batched_tokens")
    pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads} | settings)

    def run(prompts, lengths, sampled):
        handles, first = [], None
        for number, (ids, length) in enumerate(zip(prompts, lengths, strict=True)):
            decoding = {"do_sample": True} | SAMPLING if sampled else {}
            config = genai.GenerationConfig(max_new_tokens=length, ignore_eos=True, **decoding)
            handles.append(pipeline.add_request(number, ov.Tensor(np.array([ids], np.int64)), config))
        counts = [0] * len(handles)
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for number, handle in enumerate(handles):
                while handle.can_read():
                    counts[number] += sum(len(output.generated_ids) for output in handle.read().values())
            first = first or (counts[0] and time.perf_counter())
        return counts, first

    return run


def transformers(model, threads, settings):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)

    def run(prompts, lengths, sampled):
        assert not sampled and len(set(lengths)) == 1
        ids, times = torch.tensor(prompts), []
        clock = [lambda _, scores: times.append(time.perf_counter()) or scores]
        limits = {"min_new_tokens": lengths[0], "max_new_tokens": lengths[0], "do_sample": False}
        output = network.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=clock, **limits)
        return [len(row) - ids.shape[1] for row in output], times[0]

    return run


def serve(engine, model, threads, settings):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the engine prints goes to its log
    run = globals()[engine](model, int(threads), json.loads(settings))
    for line in sys.stdin:
        job, calls = json.loads(line), []
        for prompts, lengths in job["calls"]:
            start = time.perf_counter()
            counts, first = run(prompts, lengths, job["sampled"])
            end = time.perf_counter()
            assert sorted(counts) == sorted(lengths), (counts, lengths)
            calls.append(((first or end) - start, end - (first or end)))  # before and after the first token
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"calls": calls, "seconds": sum(map(sum, calls)), "peak_bytes": peak}), file=replies)


if __name__ == "__main__":
    serve(*sys.argv[1:])
