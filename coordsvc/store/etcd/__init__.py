"""A store in etcd, which several coordinators share."""

from coordsvc.store.etcd.store import EtcdStore

__all__ = ["EtcdStore"]
