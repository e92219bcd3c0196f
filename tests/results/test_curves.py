from random import Random

from gflow.results.curves import MAX_POINTS, Curve


def test_a_long_curve_is_thinned_but_keeps_its_last_lowest_and_highest():
    random = Random(1)
    values = [random.random() for _ in range(20_001)]
    curve = Curve((0, 0))
    for step, value in enumerate(values):
        curve.add(step, value)
    points = curve.points()
    assert MAX_POINTS / 2 <= len(points) <= MAX_POINTS + 3
    assert points == sorted(set(points))
    assert all(values[step] == value for step, value in points)
    assert {min(values), max(values), values[-1]} <= {value for _, value in points}
