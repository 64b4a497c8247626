from tests.matrix import drivers, scenarios


class TestScript(scenarios.Scenarios):
    integration = drivers.Script
