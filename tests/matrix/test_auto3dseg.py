from tests.matrix import drivers, scenarios


class TestAuto3DSeg(scenarios.ScenariosThatExpectATraining):
    integration = drivers.Auto3DSeg
    epoch_while_waiting = 1  # It waits before the first step of the second.
