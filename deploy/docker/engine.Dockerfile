# From the repository's root:
#   docker build -f deploy/docker/engine.Dockerfile -t baton-engine:0.1.0 .
#   docker build -f deploy/docker/engine.Dockerfile -t baton-engine:0.1.0-rbln \
#       --build-arg BASE_IMAGE=ghcr.io/rbln-sw/rbln-serve:0.11.3a1 .
# docs/deployment.md names the other bases.
ARG BASE_IMAGE=vllm/vllm-openai-cpu:v0.30.0

FROM ${BASE_IMAGE}
# For offloading. Empty leaves it out, and a base that has LMCache keeps its own.
ARG LMCACHE="lmcache>=0.5.7,<0.6"
USER root
COPY . /src/baton
RUN python3 /src/baton/deploy/docker/add_to_base.py /src/baton "${LMCACHE}" && rm -r /src/baton
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["engine"]
