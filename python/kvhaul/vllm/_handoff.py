"""The `kv_transfer_params` that a router carries from the prefill server to the decode server.

They may have passed through an end user's hands. Were a user able to pair one prompt with the
tickets of another, the wrong KV would enter the decoder's prefix cache and reach other users. So
the lease's key is a hash of a random nonce and the prompt, and the decoder works the key out from
its own prompt: with any other prompt, there is no such lease.

The key also covers the KV's origin: the weights and the adapter that it was computed with. The
parameters state that origin, and the decoder compares it with its own when it is about to load.

Where there is a secret, the prefill server signs its addresses, and the decoder dials no others.

The key covers the prompt's images and other media too, by a hash that the parameters state. So a
decoder that has been sent only the tokens, or stand-ins for the media, can still check the key, and
knows what it lacks.
"""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import json
import re
import secrets
from dataclasses import astuple, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .._engine.cuts import Cuts
from .._engine.model import digest
from .._engine.origin import Origin
from .._engine.trust import Terms, sign
from .._types import Ticket
from ._internals import LATER_PROMPT_ID, SAMPLE_ID

if TYPE_CHECKING:
    from vllm.v1.request import Request

_MAX_RANKS = 128
_MAX_TEXT = 300
_KEY = re.compile(r"[0-9a-f]{64}")
_DIGEST = re.compile(r"[0-9a-f]{0,64}")
_GROUP = re.compile(r"[\w.-]{1,64}", re.ASCII)
_ADDRESS = re.compile(r"(?:[\w.-]{1,253}|\[(?P<ipv6>[\w:.%-]+)\]):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Media:
    """A prompt's images and the like."""

    count: int = 0
    end: int = 0
    """The token after the last of them."""
    digest: str = ""
    position_delta: int = 0
    """See _internals.position_delta. It is known too late to be in the key. A decoder that goes by it salts
    its prefix cache with it, so a false one misleads only its own request.
    """

    @classmethod
    def of(cls, request: Request, position_delta: int = 0) -> Media:
        if not (features := request.mm_features):
            return cls()
        end = max(each.mm_position.offset + each.mm_position.length for each in features)
        named = [f"{each.identifier} at {each.mm_position.offset}" for each in features]
        return cls(len(features), end, digest(named), position_delta)

    @classmethod
    def parse(cls, fields: object) -> Media:
        if not (isinstance(fields, list) and list(map(type, fields)) == [int, int, str, int]):
            raise ValueError("`media` does not describe a prompt's media")
        # The digest goes into a cache salt, and vLLM's scheduler dies of one that it cannot encode.
        if not _DIGEST.fullmatch(fields[2]):
            raise ValueError("the digest in `media` is not a hash")
        return cls(*fields)

    def fields(self) -> list[object]:
        return list(astuple(self))

    def has_stand_ins(self, request: Request) -> bool:
        """Reports whether the request has other embeddings in the places of these media.

        Dynamo gives its decoders such, so that they work out the right positions. Their values mean nothing.
        """
        ours = Media.of(request)
        inputs = (name for each in request.mm_features or () for name in each.data or ())
        is_alike = (ours.count, ours.end) == (self.count, self.end) and ours.digest != self.digest
        return is_alike and any(name.endswith("_embeds") for name in inputs)

    def are_absent_from(self, request: Request) -> bool:
        return self.count > Media.of(request).count or self.has_stand_ins(request)


@dataclass(frozen=True)
class Handoff:
    """An offer of a prompt's first `tokens` tokens, made by the sidecars at `addresses`."""

    addresses: list[str]
    tokens: int
    nonce: str
    key: str
    groups: list[str] = field(default_factory=list)
    media: Media = field(default_factory=Media)
    """As the prefill server had them."""
    starts: dict[str, int] = field(default_factory=dict)
    """The first token on offer in each window, by its name. It depends on the producer's block size."""
    cuts: Cuts = field(default_factory=lambda: Cuts(1, 1))
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def create(
        cls,
        request: Request,
        addresses: list[str],
        groups: list[str],
        starts: dict[str, int],
        cuts: Cuts,
        origin: Origin,
    ) -> Handoff:
        nonce, media, tokens = secrets.token_hex(16), Media.of(request), cuts.tokens
        key = _key(request, tokens, [nonce, origin.fields(), groups, cuts], media)
        return cls(addresses, tokens, nonce, key, groups, media, starts, cuts, origin)

    @classmethod
    def parse(cls, request: Request, fields: object, terms: Terms) -> Handoff:
        """Reads what `fields` has written, or raises ValueError saying what is wrong with it."""
        if not isinstance(fields, dict):
            raise ValueError("they were not written by KvhaulConnector")
        addresses, tokens, nonce = fields.get("addresses"), fields.get("tokens"), fields.get("nonce")
        addresses = checked_addresses(addresses)
        if not (isinstance(nonce, str) and 0 < len(nonce) <= _MAX_TEXT and nonce.isascii()):
            raise ValueError("`nonce` is not a short string")
        if not (isinstance(key := fields.get("key"), str) and _KEY.fullmatch(key)):
            raise ValueError("`key` is not a hash")
        if terms.has_secret and not is_signed(fields.get("signature"), addresses, key, terms):
            raise ValueError("they were not signed with this server's secret")
        if is_rejected(request):  # There is no prompt to check the key by, and so nothing may be pulled.
            return cls(addresses, 0, nonce, key)
        if type(tokens) is not int or not 0 < tokens <= len(request.prompt_token_ids or ()):
            raise ValueError("`tokens` is not a number of tokens within the prompt")
        cuts = Cuts.parse(tokens, fields.get("cuts"))
        starts = fields.get("starts", {})
        if not (isinstance(starts, dict) and all(type(start) is int for start in starts.values())):
            raise ValueError("`starts` does not give a token for each window")
        origin = Origin.parse(fields.get("origin", {}))
        groups, media = fields.get("groups"), Media.parse(fields.get("media", Media().fields()))
        if not (
            isinstance(groups, list)
            and all(isinstance(name, str) and _GROUP.fullmatch(name) for name in groups)
        ):
            raise ValueError("`groups` is not a list of names")
        ours = Media.of(request, media.position_delta)
        if (ours != media and not media.are_absent_from(request)) or key != _key(
            request, tokens, [nonce, origin.fields(), groups, cuts], media
        ):
            raise ValueError("they were made for another prompt, LoRA adapter or multimodal input")
        return cls(addresses, tokens, nonce, key, groups, media, starts, cuts, origin)

    def fields(self, terms: Terms, position_delta: int = 0) -> dict[str, Any]:
        ours: dict[str, Any] = {
            "addresses": self.addresses,
            "tokens": self.tokens,
            "nonce": self.nonce,
            "key": self.key,
            "groups": self.groups,
            "cuts": self.cuts.fields(),
        }
        if self.media.count:
            ours.update(media=replace(self.media, position_delta=position_delta).fields())
        if self.starts:
            ours.update(starts=self.starts)
        if origin := self.origin.fields():
            ours.update(origin=origin)
        if terms.has_secret:
            ours.update(signature=signature_of(terms.secrets[0], self.addresses, self.key))
        return ours

    @property
    def tickets(self) -> list[Ticket]:
        return [{"address": address, "key": self.key} for address in self.addresses]


def is_transferable(request: Request) -> bool:
    """Reports whether the key covers all that the request's KV depends on."""
    return request.prompt_token_ids is not None and request.prompt_embeds is None


def wants_prompt_logprobs(request: Request) -> bool:
    """Those come only from running the whole prompt."""
    sampling = request.sampling_params
    return bool(sampling) and (sampling.prompt_logprobs, sampling.prompt_logprob_token_ids) != (None, None)


def can_stop_after(request: Request, tokens: int) -> bool:
    """Reports whether the prompt may be cut there: not before an image ends, nor if it must all be run."""
    generates = request.sampling_params is not None and not wants_prompt_logprobs(request)
    return generates and Media.of(request).end <= tokens


def is_rejected(request: Request) -> bool:
    """Reports whether this only stands for a request that the API server turned away.

    vLLM gives such a placeholder the parameters but not the prompt, and aborts it at once.
    """
    return bool(request.abort_immediately)


def sample_of(request: Request) -> str | None:
    """For a sample of a request with `n` above 1, returns a name that its fellows share."""
    if sample := SAMPLE_ID.fullmatch(request.request_id):
        return _key(request, request.num_prompt_tokens, sample["parent"], Media.of(request))
    return None


def reaches_router(request: Request) -> bool:
    """Reports whether vLLM will return this request's parameters to the router.

    For a list of prompts, it returns only those of the first.
    """
    whole = request.sampling_params and request.sampling_params.output_kind.name == "FINAL_ONLY"
    return not (whole and LATER_PROMPT_ID.fullmatch(request.request_id))


def signature_of(secret: bytes, addresses: list[str], key: str) -> str:
    return sign(secret, "addresses", json.dumps([addresses, key]).encode())


def is_signed(signature: object, addresses: list[str], key: str, terms: Terms) -> bool:
    if not (isinstance(signature, str) and signature.isascii()):
        return False
    return any(hmac.compare_digest(signature, signature_of(each, addresses, key)) for each in terms.secrets)


def _key(request: Request, tokens: int, salt: object, media: Media) -> str:
    adapter = request.lora_request.lora_name if request.lora_request else None
    text = json.dumps(
        [salt, adapter, media.count, media.end, media.digest, list(request.prompt_token_ids[:tokens])],
        sort_keys=True,
    )
    return hashlib.sha256(text.encode()).hexdigest()


def checked_addresses(addresses: object) -> list[str]:
    if not (isinstance(addresses, list) and 0 < len(addresses) <= _MAX_RANKS):
        raise ValueError("`addresses` is not a list with an entry for each rank")
    if not all(map(_is_address, addresses)):
        raise ValueError("an address is not host:port")
    return addresses


def _is_address(value: object) -> bool:
    match = _ADDRESS.fullmatch(value) if isinstance(value, str) and len(value) <= _MAX_TEXT else None
    if not match:
        return False
    if match["ipv6"]:
        try:
            ipaddress.IPv6Address(match["ipv6"])
        except ValueError:
            return False
    return 0 < int(match["port"]) < 1 << 16
