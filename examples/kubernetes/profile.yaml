# A training Job whose ranks run under `rackbook profile`. The image needs nsys and rackbook.
# The captures go to the claim `captures`, which must be ReadWriteMany.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      subdomain: train
      containers:
        - name: train
          image: registry.example.com/training:latest
          command: [torchrun, --nnodes=2, --nproc-per-node=8, "--node-rank=$(JOB_COMPLETION_INDEX)",
                    --master-addr=train-0.train, --no-python,
                    rackbook, profile, --out, /captures, --steps, 10-29, --,
                    python, train.py]
          env:
            # With this, captures and findings name the node, and not the pod.
            - {name: RACKBOOK_NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: captures, mountPath: /captures}
      volumes:
        - {name: captures, persistentVolumeClaim: {claimName: captures}}
