# A cluster for KubeRay that adds GPU workers on demand. Replace the image and the storage class, then:
#   kubectl create secret generic ray-token --from-literal=RAY_AUTH_TOKEN="$RAY_AUTH_TOKEN" --from-literal=RAY_AUTH_MODE=token
#   kubectl apply -f kuberay.yaml
#   kubectl port-forward service/memory-head-svc 8265
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: memory-shared
spec:
  accessModes: [ReadWriteMany] # It must support flock across nodes, as NFSv4 and CephFS do.
  storageClassName: your-shared-storage
  resources:
    requests: {storage: 500Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: memory
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    envFrom: [{secretRef: {name: ray-token}}]
  headGroupSpec:
    rayStartParams: {num-cpus: "0", disable-usage-stats: "true"} # The head runs the drivers and no jobs.
    template:
      spec:
        containers:
          - name: ray
            image: your-registry/lm-memory-orchestrator:0.3.0 # pip install -c constraints.txt .
            envFrom: [{secretRef: {name: ray-token}}]
            env: [{name: HF_HOME, value: /shared/huggingface}, {name: ORCHESTRATOR_CACHE, value: /shared/cache}]
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: [{name: shared, mountPath: /shared}]
        volumes: [{name: shared, persistentVolumeClaim: {claimName: memory-shared}}]
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: your-registry/lm-memory-orchestrator:0.3.0
              envFrom: [{secretRef: {name: ray-token}}]
              env: [{name: HF_HOME, value: /shared/huggingface}, {name: ORCHESTRATOR_CACHE, value: /shared/cache}]
              resources:
                limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
              volumeMounts: [{name: shared, mountPath: /shared}]
          volumes: [{name: shared, persistentVolumeClaim: {claimName: memory-shared}}]
