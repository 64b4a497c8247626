from tests.matrix import drivers, scenarios


class TestBundle(scenarios.ScenariosThatExpectATraining):
    integration = drivers.Bundle
