"""FBGEMM's zero-collision hash against a loop over its rules, and under TorchRec's MPZCH module."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.compat.conftest import needs_torchrec

fbgemm, t = torch.ops.fbgemm, torch.tensor


def home(id_, size):
    return int(fbgemm.murmur_hash3(t([id_]), 0, 0)) % 2**64 % size


def probe(ids, identities, max_probe=8, **options):
    return fbgemm.zero_collision_hash(t(ids, device=identities.device).long(), identities, max_probe, True, **options)


def test_murmur_hash3_gives_fbgemms_values(device):
    hashes = fbgemm.murmur_hash3(t([0, 1, -2], device=device), 0, 0).tolist()
    assert [own % 2**64 for own in hashes] == [0xFFD8B21EB0D00460, 0xD6290C3E64A73F15, 0xA4D9BCA1E5E72607]
    assert fbgemm.murmur_hash3(t([1], device=device), -5, 7).tolist() == [4413814480045341022]


class Plain:
    """Takes one id at a time, in a region of 12 slots from slot 3 on."""

    def __init__(self, policy):
        self.policy, self.ids, self.scores, self.counts = policy, [-1] * 16, [-1] * 16, [0] * 16

    def add(self, id_, score, threshold):
        window = [3 + (home(id_, 12) + step) % 12 for step in range(4)]
        held, empty = ([slot for slot in window if self.ids[slot] == wanted] for wanted in (id_, -1))
        stale = [slot for slot in window if self.scores[slot] < min(score, threshold)]
        usable = [slot for slot in window if slot in empty + stale]
        choices = held or ((empty or sorted(stale, key=self.scores.__getitem__)) if self.policy else usable)
        if not choices:
            return window[0], []
        slot, evicts = choices[0], not held and choices[0] not in empty
        self.ids[slot], self.scores[slot] = id_, max(score, self.scores[slot])
        self.counts[slot] = 1 if evicts else self.counts[slot] + 1
        return slot, [slot] * evicts


@given(st.integers(0, 1), st.lists(st.tuples(st.integers(0, 30), st.integers(1, 9), st.integers(1, 9)), min_size=30))
def test_one_id_at_a_time(policy, calls):
    plain, (identities, metadata) = Plain(policy), fbgemm.create_zch_buffer(16, True, None, True)
    buffers = {"metadata": metadata, "runtime_meta": torch.zeros_like(identities)}
    for number, score, threshold in calls:
        options = {"input_metadata": t([score]).int(), "eviction_threshold": threshold, "eviction_policy": policy}
        slots, evicted = probe([number << 40], identities, 4, local_sizes=t([12]), offsets=t([3]), **buffers, **options)
        assert (slots.item(), evicted.tolist()) == plain.add(number << 40, score, threshold)
    assert [own[:, 0].tolist() for own in (identities, *buffers.values())] == [plain.ids, plain.scores, plain.counts]


@pytest.mark.parametrize("long_type", [False, True])
def test_a_batch_leaves_a_buffer_that_fbgemm_can_search(device, long_type):
    identities, metadata = fbgemm.create_zch_buffer(64, False, torch.device(device), long_type)
    ids = (torch.randint(-40, 40, (400,)) * (2**33 + 7)).tolist()
    slots, evicted = probe(ids, identities, disable_fallback=True)
    assert metadata is None and evicted is None
    held, given_slots = identities[:, 0].tolist(), dict(zip(ids, slots.tolist(), strict=True))
    assert slots.tolist() == [given_slots[id_] for id_ in ids] and -1 in given_slots.values()
    assert sorted(set(given_slots.values()) - {-1}) == [slot for slot in range(64) if held[slot] != -1]
    for id_, slot in given_slots.items():
        window = [(home(id_, 64) + step) % 64 for step in range(8)]
        assert -1 not in [held[own] for own in (window if slot == -1 else window[: window.index(slot)])]
        assert slot == -1 or held[slot] == (id_ if long_type else int(t(id_).fmod(2**31 - 1)))
    expected = [home(id_, 64) if given_slots[id_] == -1 else given_slots[id_] for id_ in ids]
    read = torch.compile(
        lambda own: fbgemm.zero_collision_hash(own, identities, 8, True, readonly=True)[0],
        backend="aot_eager",
        fullgraph=True,
    )
    assert read(t(ids, device=device)).tolist() == probe(ids, identities)[0].tolist() == expected


def test_ids_that_are_not_drawn_share_the_reserved_slots(device):
    identities, _ = fbgemm.create_zch_buffer(20, False, torch.device(device), True)
    options = {"opt_in_prob": 50, "num_reserved_slots": 4, "disable_fallback": True}
    slots = probe([5, 6], identities, opt_in_rands=t([49, 50], device=device).int(), **options)[0].tolist()
    assert slots == [home(5, 16), 16 + home(6, 4)] and identities[identities != -1].tolist() == [5]
    assert probe([5], identities, opt_in_rands=t([99], device=device).int(), **options)[0].tolist() == slots[:1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"offsets": t([5])}, "a region within the 8 identities"),
        ({"local_sizes": t([0])}, "a region within"),
        ({"eviction_policy": 1}, "metadata goes with"),
        ({"opt_in_prob": 5}, "at least one slot"),
        ({"input_metadata": t([1, 2]).int()}, "input_metadata must have shape"),
    ],
)
def test_bad_arguments_change_nothing(options, words):
    identities, _ = fbgemm.create_zch_buffer(8)
    with pytest.raises(ValueError, match=words):
        probe([1], identities, **options)
    assert (identities == -1).all()


@needs_torchrec
@pytest.mark.parametrize("policy", ["SINGLE_TTL_EVICTION", "LRU_EVICTION"])
def test_torchrecs_module_admits_evicts_and_resumes(device, policy, monkeypatch):
    from torchrec import JaggedTensor
    from torchrec.modules import hash_mc_evictions, hash_mc_modules

    def build():
        config = hash_mc_evictions.HashZchEvictionConfig(features=["f"], single_ttl=1)
        options = {
            "eviction_policy_name": hash_mc_evictions.HashZchEvictionPolicyName[policy],
            "eviction_config": config,
        }
        return hash_mc_modules.HashZchManagedCollisionModule(16, torch.device(device), 2, **options).to(device)

    def rows(module, first):
        ids = torch.arange(first, first + 16, device=device)
        return module({"f": JaggedTensor(ids, lengths=torch.ones_like(ids))})["f"].values()

    module = build()
    for hour, first in (100, 2**40), (103, 2**50):
        monkeypatch.setattr("time.time", lambda hour=hour: 3600.0 * hour)
        assert sorted((own := rows(module, first)).tolist()) == list(range(16))
        evicted = module.evict()
    monkeypatch.undo()
    assert evicted.tolist() == list(range(16))
    (resumed := build()).load_state_dict(module.state_dict())
    assert torch.equal(rows(resumed.eval(), 2**50), own)
