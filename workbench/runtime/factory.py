"""Creates a local or a remote interpreter."""

from collections.abc import Callable

from workbench.errors import InputError
from workbench.graph import Graph, Network
from workbench.runtime.interpreter import Interpreter
from workbench.runtime.options import INTERPRETER_OPTIONS, CompileOptions, check_option_names
from workbench.runtime.package import PortableModel
from workbench.runtime.protocols import InterpreterProtocol
from workbench.utils.messages import format_option


def create_interpreter(
    network: Network,
    graph: Graph,
    backend: str,
    options: CompileOptions,
    serialize_model: Callable[[], PortableModel],
    is_stepwise: bool = False,
) -> InterpreterProtocol:
    """Compile `graph` for `backend`. `serialize_model` is called only for a remote target."""
    check_option_names(backend, options.backend_options)
    keywords = options.to_keywords(INTERPRETER_OPTIONS)
    if options.remote is None:
        if options.token is not None or options.certificate is not None:
            raise InputError(
                f"{format_option('token')} and {format_option('certificate')} require "
                f"{format_option('remote', 'http://host:port')}."
            )
        return Interpreter(network, backend, graph=graph, is_stepwise=is_stepwise, **keywords)
    from workbench.runtime.remote.client import Connection, RemoteInterpreter

    connection = Connection(options.remote, options.token, options.certificate)
    return RemoteInterpreter(connection, network, serialize_model(), backend, graph, keywords)
