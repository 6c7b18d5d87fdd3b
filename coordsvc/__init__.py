"""The coordinator and its command line. Training programs import `coordsvc_client` instead."""
