# vLLM with kvhaul and vllm-router. From the repository's root:
#   make wheel && docker build -f examples/kubernetes/Dockerfile -t vllm-kvhaul dist
FROM vllm/vllm-openai:v0.36.0
COPY kvhaul-*-manylinux*.whl /opt/wheels/
RUN python3 -m pip install --no-cache-dir --no-index --find-links /opt/wheels kvhaul \
 && python3 -m pip install --no-cache-dir vllm-router==0.1.17
USER 1000:1000
