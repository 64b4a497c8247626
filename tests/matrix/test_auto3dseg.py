from tests.matrix import drivers, scenarios


class TestAuto3DSeg(scenarios.ScenariosThatExpectATraining):
    integration = drivers.Auto3DSeg
