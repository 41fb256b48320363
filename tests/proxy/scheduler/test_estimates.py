import pytest

from baton_proxy.fleet.latency_table import LatencyTable, ScaledTable


def taught(secs_of, sizes, now=0.0):
    table = LatencyTable(1.0)
    for size in sizes:
        table.note(size, secs_of(size), now)
    return table


@pytest.mark.parametrize(
    "secs_of", [lambda size: 0.05 + size / 1e4, lambda size: size / 1e4 + (size / 1e4) ** 2]
)
def test_a_latency_table_follows_a_fixed_cost_or_a_quadratic_one(secs_of):
    table = taught(secs_of, [round(10 * 1.5**n) for n in range(20)])
    for size in (20, 700, 5000, 20_000):
        assert table.at(size) == pytest.approx(secs_of(size), rel=0.05)


def test_one_slow_timing_does_not_count_and_old_ones_give_way_at_once():
    table = taught(lambda size: 0.1, [1000] * 3)
    table.note(1000, 30.0, 1.0)
    table.note(4000, 30.0, 1.0)
    assert (table.at(1000), table.at(4000)) == (0.1, 30.0)
    table.note(1000, 0.2, 200.0)
    assert (table.at(1000), table.at(4000)) == (0.2, 30.0)


def test_a_slower_engine_is_known_as_such_and_equal_ones_look_equal():
    table = LatencyTable(1.0)
    scaled = {secs: ScaledTable(table) for secs in (0.1, 0.104, 0.097, 0.3)}
    for now in range(40):
        for secs, gauge in scaled.items():
            gauge.note(1000, secs, now)
    *usual, slow = (gauge.at(1000) for gauge in scaled.values())
    assert len(set(usual)) == 1 and slow > 2 * usual[0]


def test_more_work_is_never_taken_to_be_quicker():
    table = taught({4: 0.12, 6: 0.17, 8: 0.15, 12: 0.2}.get, [4, 6, 8, 12])
    times = [table.at(size) for size in range(1, 20)]
    assert times == sorted(times) and table.at(12) == 0.2


def test_a_fixed_cost_is_not_multiplied_beyond_the_reach():
    table = LatencyTable(1e-5, reach=2)
    assert table.at(4000) == pytest.approx(0.04)
    table.note(8, 0.4, 0.0)
    assert table.at(4000) == 0.8


def test_a_padded_step_takes_as_long_for_fewer_answers():
    table = LatencyTable(0.02, growth=0.0)
    table.note(8, 0.03, 0.0)
    assert table.at(1) == table.at(16) == 0.03
