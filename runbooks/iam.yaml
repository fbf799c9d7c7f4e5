# A CloudFormation template of the instance profiles that cluster.yaml names. cloud.md has the command.
# Both roles can use one bucket. The head can also launch workers, and tag and terminate the Ray cluster's own nodes.
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Bucket: {Type: String, Description: "The bucket's name, without s3://"}

Resources:
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: objdisc-head, Roles: [!Ref HeadRole]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: objdisc-worker, Roles: [!Ref WorkerRole]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]

  BucketPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["s3:ListBucket"]
            Resource: !Sub "arn:aws:s3:::${Bucket}"
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: !Sub "arn:aws:s3:::${Bucket}/*"

  AutoscalerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: ["ec2:DescribeInstances"] # it cannot be limited to a resource
            Resource: "*"
          - Effect: Allow
            Action: ["ec2:RunInstances"]
            Resource: "arn:aws:ec2:*:*:instance/*"
            Condition: {StringEquals: {"aws:RequestTag/ray-cluster-name": objdisc}}
          - Effect: Allow # what a launch refers to or creates besides the instance. Ray tags none of it.
            Action: ["ec2:RunInstances"]
            Resource:
              - "arn:aws:ec2:*::image/*"
              - "arn:aws:ec2:*::snapshot/*"
              - "arn:aws:ec2:*:*:key-pair/*"
              - "arn:aws:ec2:*:*:network-interface/*"
              - "arn:aws:ec2:*:*:security-group/*"
              - "arn:aws:ec2:*:*:spot-instances-request/*"
              - "arn:aws:ec2:*:*:subnet/*"
              - "arn:aws:ec2:*:*:volume/*"
          - Effect: Allow
            Action: ["ec2:CreateTags"]
            Resource: "arn:aws:ec2:*:*:instance/*"
            Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
          - Effect: Allow
            Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
            Resource: "arn:aws:ec2:*:*:instance/*"
            Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": objdisc}}
          - Effect: Allow # a launch with an instance profile needs it
            Action: ["iam:PassRole"]
            Resource: !GetAtt WorkerRole.Arn
            Condition: {StringEquals: {"iam:PassedToService": ec2.amazonaws.com}}
          - Effect: Allow # an account's first spot request needs it
            Action: ["iam:CreateServiceLinkedRole"]
            Resource: "arn:aws:iam::*:role/aws-service-role/spot.amazonaws.com/*"
            Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
