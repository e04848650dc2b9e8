# From the root of a clone: docker build -f launch/Dockerfile -t capyflash .
# CUDA comes from pip's wheels and the driver from the host, so the base needs neither.
FROM python:3.11-slim-bookworm AS runtime
ENV PIP_NO_CACHE_DIR=1
COPY launch/requirements/run.txt /requirements/
RUN pip install -r /requirements/run.txt

FROM runtime AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY launch/requirements/build.txt launch/requirements/nvcc.txt /requirements/
# The compiler goes apart, because torch pins another version of the same packages.
RUN pip install -r /requirements/build.txt && pip install --target /toolkit -r /requirements/nvcc.txt
ENV CUDACXX=/toolkit/nvidia/cu13/bin/nvcc LIBRARY_PATH=/toolkit/nvidia/cu13/lib
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY launch launch
COPY csrc csrc
COPY capyflash capyflash
RUN pip wheel --no-deps --no-build-isolation --wheel-dir /wheels \
    --config-settings=cmake.define.CAPYFLASH_CUDA=ON .

FROM runtime
RUN --mount=from=build,source=/wheels,target=/wheels pip install --no-deps /wheels/*.whl \
    && useradd --create-home --uid 1000 capyflash && install -d -o capyflash /cache
USER 1000
ENV HF_HOME=/cache
EXPOSE 8080
ENTRYPOINT ["capyflash", "serve", "--host", "0.0.0.0"]
