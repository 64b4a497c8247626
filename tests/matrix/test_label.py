from tests.matrix import drivers, scenarios


class TestLabel(scenarios.ScenariosThatExpectATraining):
    integration = drivers.Label
