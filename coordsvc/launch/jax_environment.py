"""The variables that take `jax.distributed.initialize()` to the coordinator."""

from coordsvc_proto.net.address import Address
from coordsvc_proto.net.credentials import Credentials


def jax_environment(
    address: Address | None, task_id: int, num_tasks: int, credentials: Credentials
) -> dict[str, str]:
    if address is None:
        return {}
    variables = {
        "JAX_COORDINATOR_ADDRESS": str(address),
        # Process 0 starts JAX's own service regardless, by default on our port of every interface.
        "JAX_COORDINATOR_BIND_ADDRESS": "127.0.0.1:0",
        # JAX has no variables of its own for these, but reads Open MPI's. It looks for them
        # first, and only if the URI is set, which it does not parse when it has an address.
        "OMPI_MCA_orte_hnp_uri": "",
        "OMPI_COMM_WORLD_SIZE": str(num_tasks),
        "OMPI_COMM_WORLD_RANK": str(task_id),
        "OMPI_COMM_WORLD_LOCAL_RANK": str(task_id),
    }
    if (tls := credentials.tls) and tls.ca and tls.cert and tls.key:
        variables["JAX_MTLS_CA_FILE"] = str(tls.ca.path)
        variables["JAX_MTLS_CERT_FILE"] = str(tls.cert.path)
        variables["JAX_MTLS_KEY_FILE"] = str(tls.key.path)
    return variables
