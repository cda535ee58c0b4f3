# Two pods train a small model, with nothing but kubectl. Replace IMAGE and BUCKET, then:
#
#   runner image --set launch.registry=REGISTRY      # prints the image
#   kubectl create secret generic runner-store --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f k8s/example.yaml
#
# Watch it with `runner logs -f example --runs s3://BUCKET/runs`. Deleting the Job saves the run, and applying the
# file again resumes it.
apiVersion: v1
kind: ConfigMap
metadata:
  name: runner-example
data:
  manifest.toml: |
    name = "example"
    model = { type = "tts", width = 64, blocks = 2, heads = 4, mlp_width = 128, time_features = 64, modulation_rank = 16, text = { width = 64, layers = 1, heads = 4, mlp_width = 128 } }
    objective = { type = "tts_flow" }
    data = { uri = "demo://speech" }
    train = { steps = 100, global_batch = 16, micro_batch = 8 }
    optimizer = { lr = 3e-3 }
    parallel = { nodes = 2, threads = 1 }
    sample = { count = 2 }
---
apiVersion: v1
kind: Service
metadata:
  name: runner-example
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: runner-example
---
apiVersion: batch/v1
kind: Job
metadata:
  name: runner-example
spec:
  completionMode: Indexed
  completions: 2 # this and parallelism must equal parallel.nodes
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
      - action: Ignore # saved on SIGTERM
        onExitCodes: { containerName: runner, operator: In, values: [75] }
      - action: FailJob # a permanent failure, or an invalid setting
        onExitCodes: { containerName: runner, operator: In, values: [1, 2] }
  template:
    spec:
      restartPolicy: Never
      subdomain: runner-example
      terminationGracePeriodSeconds: 330 # more than launch.grace_seconds
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: runner
          image: IMAGE
          args: [job, /manifests/manifest.toml, --run-id, example, --runs, "s3://BUCKET/runs"]
          env:
            - { name: RUNNER_MASTER_ADDR, value: runner-example-0.runner-example }
            - { name: RUNNER_REPLACED, value: "1" }
            - name: RUNNER_JOB_ID
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']" } }
          envFrom:
            - secretRef: { name: runner-store }
          # resources: { limits: { nvidia.com/gpu: 1 } }
          volumeMounts:
            - { name: manifests, mountPath: /manifests }
            - { name: shared-memory, mountPath: /dev/shm }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      volumes:
        - { name: manifests, configMap: { name: runner-example } }
        - { name: shared-memory, emptyDir: { medium: Memory, sizeLimit: 2Gi } }
