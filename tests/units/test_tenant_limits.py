from contextlib import ExitStack

import pytest

import kvrelay
from router_svc.preprocess.tenant_limits import TenantBudget


def test_budget_limits_each_tenant_and_all_together_and_a_refusal_holds_nothing():
    budget = TenantBudget(2, "too many", overall=3)
    for _ in range(2):
        with ExitStack() as held:
            for tenant, is_refused in zip("aaabc", (False, False, True, False, True), strict=True):
                if is_refused:
                    with pytest.raises(kvrelay.OverloadedError, match="too many"):
                        held.enter_context(budget.holding(tenant, 1))
                else:
                    held.enter_context(budget.holding(tenant, 1))
