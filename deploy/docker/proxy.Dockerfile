# From the repository's root:
#   docker build -f deploy/docker/proxy.Dockerfile -t baton-proxy:0.1.0 .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS build
COPY . /src
# The constraints are the versions that the tests ran with.
RUN python3 -m venv --without-pip /opt/baton \
    && python3 -m pip --python /opt/baton/bin/python install --no-cache-dir \
        --constraint /src/constraints.txt "/src[tracing]"

FROM ${PYTHON_IMAGE}
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH BATON_HOST=0.0.0.0
# A number, since Kubernetes cannot check runAsNonRoot against a name.
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve"]
