"""The old name of `ParameterTypes`."""

from proxy.expressions.bindings import ParameterTypes

SharedParameters = ParameterTypes
