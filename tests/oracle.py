"""What plain transformers computes for one row alone, and rows to ask it about."""

import json
import random

import torch

from tiny import WORDS, picture


def user(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": "user", "content": content}


def assistant(text, **fields):
    return {"role": "assistant", "content": [{"type": "text", "text": text}], **fields}


def chat(*messages):
    return {"messages": list(messages)}


def images_of(row):
    parts = [part for message in row["messages"] for part in message["content"]]
    return [part["image"] for part in parts if part["type"] == "image"]


def random_rows(seed, count=7):
    """Rows from few pictures and few words, so that they fork at every depth."""
    rng = random.Random(seed)
    pictures = [
        picture(seed * 3 + i, size) for i, size in enumerate([(40, 28), (40, 28), (20, 44)])
    ]

    def words():
        return " ".join(rng.choices(WORDS[:3], k=rng.randint(1, 4)))

    rows = [[user("the", each, "what"), assistant("a cat")] for each in pictures[:2]]
    rows.append([user(words()), assistant(words())])
    while len(rows) < count:
        messages = rng.choice(rows)[: 2 * rng.randint(0, 2)]
        if messages and rng.random() < 0.5:
            rows.append([*messages[:-1], assistant(words())])
        else:
            parts = [*rng.choices(pictures, k=rng.randint(0, 2)), words()]
            rng.shuffle(parts)
            rows.append([*messages, user(*parts), assistant(words())])
    return [chat(*messages) for messages in rows]


def write_rows(path, rows):
    """Save rows as JSON Lines, with their pictures as files beside it."""

    def saved(image):
        name = f"{id(image)}.png"
        image.save(path.parent / name)
        return name

    path.write_text("".join(json.dumps(row, default=saved) + "\n" for row in rows))
    return path


def plain_logprobs(network, processor, token_ids, trained, images, **options):
    """The log-probs of the trained tokens, from real pixels through the model's own forward."""
    ids = torch.as_tensor(token_ids)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    is_image = ids == network.config.image_token_id
    for count in range(1, len(images) + 1 if is_image.any() else 0):
        # A sample of an early turn holds only the images up to that turn.
        text = " ".join([processor.image_token] * count)
        media = processor(text=[text], images=[images[:count]], return_tensors="pt", **options)
        if (media.pop("input_ids") == network.config.image_token_id).sum() == is_image.sum():
            types = {name: is_image.long() for name in media if name.endswith("token_type_ids")}
            inputs = {**media.to(network.dtype), **inputs, **types}
            break
    inputs = {name: each.to(network.device) for name, each in inputs.items()}
    depths = torch.as_tensor(trained).nonzero()[:, 0]
    logits = network(**inputs, use_cache=False).logits[0, depths - 1]
    return logits.float().log_softmax(-1)[range(len(depths)), ids[0, depths]]


def plain_scores(model, rows, network=None):
    """For each sample that seewell renders from `rows`, plain transformers' log-probs."""
    for sample in list(model.scored_samples(rows)):
        yield plain_logprobs(
            network or model.network,
            model.processor,
            sample.token_ids,
            sample.trained,
            images_of(rows[sample.row]),
            **model.family.settings.processor,
        )


def plain_gradients(model, rows):
    """The mean loss of a trained token, and its gradient by parameter name."""
    model.network.zero_grad()
    total = count = 0
    for logprobs in plain_scores(model, rows):
        if logprobs.requires_grad:
            (-logprobs.sum()).backward()
        total, count = total - logprobs.sum().item(), count + len(logprobs)
    gradients = {
        name: (torch.zeros_like(weight) if weight.grad is None else weight.grad / count).float()
        for name, weight in model.network.named_parameters()
        if weight.requires_grad
    }
    model.network.zero_grad()
    return total / count, gradients


def gradient_error(found, expected):
    """The worst relative error of any parameter's gradient.

    A key's bias moves every score of a query alike, so its true gradient is zero and both sides
    hold only rounding noise. It is measured against the gradient of the key's weight.
    """
    assert found.keys() == expected.keys()

    def scale(name):
        is_key_bias = name.endswith("bias") and "k_proj" in name
        return expected[name.removesuffix("bias") + "weight" if is_key_bias else name].norm()

    errors = [(found[n] - expected[n]).norm() / scale(n).clamp(min=1e-30) for n in expected]
    return torch.stack(errors).max().item()


def flat(scores):
    return torch.cat([torch.as_tensor(each).detach().cpu() for each in scores])


def errors_over_plains(load, adapt, one_step, family, **options):
    """In bfloat16 against float32: of the log-probs, and of the gradients."""
    rows = random_rows(7, 12)
    exact, rounded = (adapt(load(family, dtype=x), **options) for x in ("float32", "bfloat16"))
    with torch.no_grad():
        truth = flat(plain_scores(exact, rows))
        plain_error = (flat(plain_scores(rounded, rows)) - truth).abs().mean()
    of_logprobs = (flat(rounded.score(rows)) - truth).abs().mean() / plain_error
    truth = plain_gradients(exact, rows)[1]
    plain_error = gradient_error(plain_gradients(rounded, rows)[1], truth)
    return of_logprobs, gradient_error(one_step(rounded, rows, **options)[1], truth) / plain_error
