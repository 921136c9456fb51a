# Build from the repository's root. See docs/deploy.md.
FROM python:3.11-slim-trixie AS base

FROM base AS build
ENV PIP_NO_CACHE_DIR=1
# cpu, or a CUDA build such as cu126 or cu130. Those include CUDA's libraries, so the base image is the same.
ARG TORCH_BUILD=cpu
RUN python3 -m venv /opt/parenchyma
RUN /opt/parenchyma/bin/pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/${TORCH_BUILD}
COPY . /src
# [cluster] adds Celery and PostgreSQL's driver.
ARG EXTRAS=""
RUN /opt/parenchyma/bin/pip install "/src${EXTRAS}"

FROM base
# The model store is in the home folder, and so on the volume.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/parenchyma --shell /usr/sbin/nologin parenchyma \
    && install -d -m 700 -o parenchyma -g parenchyma /var/lib/parenchyma
COPY --from=build /opt/parenchyma /opt/parenchyma
COPY deploy/docker/health.py /opt/parenchyma/
ENV PATH=/opt/parenchyma/bin:$PATH PYTHONUNBUFFERED=1
USER 10001:10001
# Every command looks for parenchyma.yaml in the current folder.
WORKDIR /etc/parenchyma
VOLUME /var/lib/parenchyma
EXPOSE 11112 8080
HEALTHCHECK --interval=30s --timeout=30s --start-period=2m CMD ["python", "/opt/parenchyma/health.py"]
ENTRYPOINT ["parenchyma"]
CMD ["serve"]
