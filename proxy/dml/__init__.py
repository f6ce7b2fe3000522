"""INSERT, UPDATE, DELETE and COPY. A write is checked whole, and buffered until its commit.

`insert`, `modify` and `copy` are the statements. They get their values from `computing`, and give
the rows to `writing`, which has the `destination` check each column.
"""

from proxy.dml.copy import prepare_copy
from proxy.dml.dynamic_keys import requiring_keys
from proxy.dml.insert import prepare_insert
from proxy.dml.modify import prepare_modify
from proxy.dml.privileges import require_privileges
from proxy.session.prepared import Routes
from sqlparse_ext.dml import CopyFrom, Insert, Modify

__all__ = ["ROUTES", "require_privileges", "requiring_keys"]

ROUTES: Routes = {CopyFrom: prepare_copy, Insert: prepare_insert, Modify: prepare_modify}
