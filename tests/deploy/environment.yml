# The programs that run.sh checks deploy/ with.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - actionlint=1.7.12
  - docker-compose=5.5.1
  - etcd=3.4.16
  - kubernetes-client=1.34.3
  - kubernetes-helm=4.2.0
  - kubernetes-server=1.34.3
  - prometheus=2.34.0
