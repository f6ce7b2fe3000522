"""A process that poses as Milvus 2.6 with one empty table, and throws away what is inserted.

It prints its port, and serves until its standard input closes.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
from pymilvus.grpc_gen import common_pb2, milvus_pb2, schema_pb2

TABLE, DIMENSION = "loaded", 384
_SERVICE = milvus_pb2.DESCRIPTOR.services_by_name["MilvusService"]


def _description():
    reply = milvus_pb2.DescribeCollectionResponse(
        collection_name=TABLE, collectionID=1, consistency_level=common_pb2.Bounded
    )
    reply.schema.name, add = TABLE, reply.schema.fields.add
    add(name="id", data_type=schema_pb2.Int64, is_primary_key=True)
    add(name="title", data_type=schema_pb2.VarChar).type_params.add(key="max_length", value="200")
    dense = add(name="dense", data_type=schema_pb2.FloatVector)
    dense.type_params.add(key="dim", value=str(DIMENSION))
    return reply


def _handler(reply):
    serialised = reply.SerializeToString()
    return grpc.unary_unary_rpc_method_handler(lambda request, context: serialised)


def main():
    replies = {
        method.name: getattr(milvus_pb2, method.output_type.name, common_pb2.Status)()
        for method in _SERVICE.methods
    }
    replies["GetVersion"].version = "v2.6.18"
    replies["ListDatabases"].db_names.append("default")
    replies["DescribeCollection"] = _description()
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.max_receive_message_length", -1)])
    handlers = {name: _handler(reply) for name, reply in replies.items()}
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICE.full_name, handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()
    server.stop(0)


if __name__ == "__main__":
    main()
