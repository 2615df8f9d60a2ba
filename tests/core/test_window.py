from warmroute_core.window import RollingWindow


def test_rate_is_in_tokens_over_the_latest_requests():
    window = RollingWindow(2)
    assert (window.hit_rate, window.span_s(0)) == (None, None)
    window.add(1, 1, 1000, 0)
    window.add(2, 1, 10, 10)
    assert window.hit_rate == 10 / 1010
    window.add(3, 1, 90, 40)
    assert (window.hit_rate, window.span_s(10)) == (0.5, 8)
    window.clear()
    assert window.hit_rate is None


def test_sample_larger_than_the_window_is_kept_whole():
    window = RollingWindow(2)
    window.add(1, 1, 100, 0)
    window.add(2, 50, 100, 75)
    assert window.hit_rate == 0.75


def test_tokens_stay_with_the_request_that_is_counted_later():
    window = RollingWindow(1)
    window.add(1, 0, 100, 25)
    window.add(2, 0, 0, 0)
    window.add(3, 1, 0, 0)
    assert window.hit_rate == 0.25
