"""The fork server imports this, so that the cells of a run share what each would have to load."""

from ...compiler.op_database import operator_infos

operator_infos()
