from monai_ddp_ext.launch.ranks import NodeRanks, worker_variables


def test_ranks_count_over_unequal_nodes_and_within_a_role():
    ranks = NodeRanks(2, workers=[2, 3, 2], roles=["trainer", "reader", "trainer"])
    names = ("LOCAL_RANK", "RANK", "WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
    found = [[int(env[name]) for name in names] for env in worker_variables(ranks, ("host", 1), "job", 0, 0)]
    assert found == [[0, 5, 7, 2, 4, 2, 3], [1, 6, 7, 3, 4, 2, 3]]
