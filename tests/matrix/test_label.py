from tests.matrix import drivers, scenarios


class TestLabel(scenarios.ScenariosThatExpectATraining):
    integration = drivers.Label

    def test_a_bad_case_is_named_and_left_out(self, skipping):
        """Not extended here, where it is the default."""
        super().test_a_bad_case_is_named_and_left_out(skipping)
